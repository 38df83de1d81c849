// A call that has been validated and given to a provider. Failures are thrown as Failure.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "core/registry.hpp"
#include "core/validate.hpp"

namespace harken {

class Plan {
 public:
  // Follows no pointer, so results may be only described as yet. A caller who merely asks a question may also leave
  // their addresses out of account, with `is_placed` false. `call` must outlive the plan.
  Plan(ProviderList providers, const Call& call, bool is_placed = true);

  const Provider& provider() const { return *provider_; }
  // The provider's own, then the queries after RoPE.
  size_t workspace_bytes() const { return workspace_bytes_; }

  // Checks lengths and tables where that is due, and runs the call. The results of a forward pass or a merge, and
  // dropout's seed, may have been allocated since it was planned: in the same layout, and aligned to 16 bytes.
  void run(const harken_context& context, std::optional<uint64_t> capture_id = std::nullopt);

 private:
  size_t count_workspace_bytes() const;
  size_t rotated_query_bytes() const;
  void follow_results();
  void check_values_if_due(Resources& resources) const;
  void launch(const Resources& resources);

  const Call& call_;
  Work work_;
  const Provider* provider_ = nullptr;
  size_t workspace_bytes_ = 0;
};

}  // namespace harken
