"""An attention back end for vLLM, which finds it through the entry point in `_harken_vllm`. See docs/vllm.md."""

import vllm

from harken import Unsupported

SERIES = "0.36"  # vLLM changes what it asks of a back end from one minor version to the next.

if not vllm.__version__.startswith(f"{SERIES}."):
    raise Unsupported(
        f"harken's back end needs vLLM {SERIES}, but this is vLLM {vllm.__version__}. Install 'vllm=={SERIES}.*', or"
        " start vLLM without HARKEN_VLLM=1 and --attention-backend HARKEN"
    )
