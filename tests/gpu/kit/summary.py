"""The results so far, as Markdown, beside the goals for an H100."""

from typing import Any

from results import figure, table
from runner import ROOT, Result
from workloads import WORKLOADS

TIMES_NIXL = {"chat": 10, "short": 2, "split": 10, "shreds": 100, "long": 3}
OFFLOAD_SHARE = {"chat": 0.9, "short": 0.5, "split": 0.85, "shreds": 0.7, "long": 0.9}
TCP_SHARE = 0.85
PRODUCT_SHARE = 0.9
# The pulls are paced at 50, which they can only approach.
PULL_GB_PER_S = 48


def summarise(results: list[Result], is_rehearsal: bool) -> str:
    passed = [result for result in results if result.verdict == "passed"]
    machines = [record["machine"]["gpus"] for record in records(passed, "doctor")]
    title = " on ".join([f"kvferry {(ROOT / 'revision').read_text().strip()}", *machines])
    if is_rehearsal:
        title += "\n\nThis was a rehearsal with no GPU, so its figures mean nothing."
    troubles = [[it.step, it.name, it.verdict, it.detail] for it in results if it not in passed]
    sections = [
        title,
        sweep(passed),
        speeds(passed),
        beside(passed),
        table(["Step", "Name", "Verdict", "Why"], troubles) if troubles else "",
        f"{len(passed)} of {len(results)} runs passed.",
    ]
    return "\n\n".join(filter(None, sections)) + "\n"


def records(results: list[Result], step: str, prefix: str = "") -> list[dict[str, Any]]:
    chosen = (it for it in results if it.step == step and it.name.startswith(prefix))
    return [record for result in chosen for record in result.records]


def gb_per_s(results: list[Result], step: str, prefix: str) -> float:
    """Of the fastest such run, or 0 if there is none."""
    rates = (it["bytes"] / it["median_ms"] / 1e6 for it in records(results, step, prefix))
    return float(max(rates, default=0))


def against(ours: float, theirs: float, goal: float) -> str:
    if not ours or not theirs:
        return "-"
    return f"{figure(ours / theirs)} ({'goal' if ours / theirs >= goal else 'MISSES'} {goal:g})"


def speeds(results: list[Result]) -> str:
    def column(workload: str) -> dict[str, str]:
        ours, nixl = (gb_per_s(results, "race", f"{workload} {who}") for who in ("kvferry", "nixl"))
        on_gpu, on_host = (gb_per_s(results, "tcp", f"{workload} {it}") for it in ("cuda", "host"))
        offloads = [it for it in records(results, "offload") if it["workload"] == workload]
        shares = {it["direction"]: it["share"] for it in offloads}
        return {
            "cuda_ipc, GB/s": figure(ours) if ours else "-",
            "NIXL, GB/s": figure(nixl) if nixl else "-",
            "Times NIXL": against(ours, nixl, TIMES_NIXL[workload]),
            "Save, share of one copy": against(shares.get("save", 0), 1, OFFLOAD_SHARE[workload]),
            "Load, share of one copy": against(shares.get("load", 0), 1, OFFLOAD_SHARE[workload]),
            "tcp, share of host memory": against(on_gpu, on_host, TCP_SHARE),
        }

    columns = [column(workload) for workload in WORKLOADS]
    rows = [[label, *(cells[label] for cells in columns)] for label in columns[0]]
    rows = [row for row in rows if set(row[1:]) != {"-"}]
    return table(["", *WORKLOADS], rows) if rows else ""


def sweep(results: list[Result]) -> str:
    runs = [result for result in results if result.step == "sweep"]
    rows = [
        [f"{cells[0]['direction']}, {cells[0]['piece_bytes']} B"]
        + [figure(cell["gb_per_s"]) for cell in cells]
        for cells in zip(*(run.records for run in runs), strict=True)
    ]
    return table(["GB/s by piece", *(run.name for run in runs)], rows) if runs else ""


def beside(results: list[Result]) -> str:
    return "".join(
        f"Beside pulls at {against(it['pull_gb_per_s'], 1, PULL_GB_PER_S)} GB/s, a product keeps "
        f"{against(it['tflops_beside'], it['tflops_alone'], PRODUCT_SHARE)} of its speed."
        for it in records(results, "beside")
    )
