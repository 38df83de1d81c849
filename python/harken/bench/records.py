"""The recorded times of FlashAttention-3 and other peers, which stand in for those that are not run."""

import csv
from collections.abc import Sequence
from importlib.resources import files
from statistics import geometric_mean

from harken.bench.results import Latency, Result, Status

FILES = ("h100-peers.csv", "h100-model-peers.csv")
# Those whose times stand in, and their columns in the records.
PEERS = {
    "flash_attn_3": "fa3_us",
    "flash_attn_3_cascade": "fa3_cascade_us",
    "flash_attn_4": "fa4_us",
    "flex_attention": "flex_attention_us",
    "flashinfer": "flashinfer_us",
    "flashmla": "flashmla_us",
    "sdpa_efficient": "efficient_us",
}
RECORDED_ON = "NVIDIA H100 80GB HBM3"  # The driver's name for an H100 SXM.
WITNESSES = {"cudnn": "cudnn_us", "sdpa": "aten_us"}  # Peers that run here too, and their columns in the records.
LARGEST_DRIFT = 0.05


def load() -> dict[str, dict[str, str]]:
    tables = [(files("harken.bench") / file).read_text().splitlines() for file in FILES]
    return {row["name"]: row for lines in tables for row in csv.DictReader(lines)}


def completed(suite: Sequence[Result], device_name: str) -> list[Result]:
    """One suite's results, with a recorded one wherever a peer is absent or was not called."""
    results = {(result.case.name, result.implementation): result for result in suite}
    for recorded in stand_ins(suite, device_name):
        place = recorded.case.name, recorded.implementation
        if place not in results or results[place].status is Status.UNSUPPORTED:
            results[place] = recorded
    return list(results.values())


def stand_ins(suite: Sequence[Result], device_name: str) -> list[Result]:
    """The recorded results for one suite. They count if the run's witnesses match their own records."""
    records = load()
    cases = {result.case.name: result.case for result in suite if result.case.name in records}
    comparable = device_name == RECORDED_ON
    findings = [] if comparable else [f"the records are of an {RECORDED_ON}"]
    for witness, column in WITNESSES.items():
        recorded = {name: float(records[name][column]) / 1e6 for name in cases if records[name].get(column)}
        ratios = [
            result.latency.seconds / recorded[result.case.name]
            for result in suite
            if result.implementation == witness and result.latency and result.case.name in recorded
        ]
        if ratios:
            drift = geometric_mean(ratios) - 1
            comparable &= abs(drift) <= LARGEST_DRIFT
            findings.append(f"{witness} is {drift:+.1%} from its records")
        elif recorded:
            comparable = False
            findings.append(f"{witness} was not timed")
    verdict = "counted in" if comparable else "left out of"
    drifts = f"{', '.join(findings)} (suite's geometric mean; limit {LARGEST_DRIFT:.0%})"
    reason = f"{verdict} the speed-up: {drifts if findings else 'the same device, but no peer here to show a drift'}"
    status = Status.RECORDED if comparable else Status.RECORDED_UNUSED
    return [
        Result(case, peer, status, Latency(float(records[name][column]) / 1e6), reason)
        if records[name].get(column)
        else Result(case, peer, Status.UNSUPPORTED, reason="no time was recorded")
        for peer, column in PEERS.items()
        if any(records[name].get(column) for name in cases)
        for name, case in cases.items()
    ]
