"""Run the benchmarks, and print a Markdown table for each job."""

import argparse
import json
import sys
from pathlib import Path

from benchmarks.harness import compare, load_jobs


def format_ratio(ratio):
    return "" if ratio == 1 else f"{ratio:,.0f}x" if ratio > 100 else f"{ratio:.3g}x"


def format_row(job, contender, result):
    target, ratio, error = job.targets.get(contender), result["ratio"], result["error"]
    target_status = f" ({'meets' if ratio >= target else 'misses'} {target:g}x)" if target else ""
    answer = result["score"] or ("" if error is None else f"differs by {error:.0e}")
    cells = [
        contender + (f" ({result['setting']})" if result["setting"] else ""),
        f"{result['first']:.3g}",
        f"{result['seconds']:.3g}",
        f"{result['rate']:,.0f}" if result["rate"] > 100 else f"{result['rate']:.3g}",
        f"{result['memory']:.0f}",
        format_ratio(ratio) + target_status,
        format_ratio(result["first_ratio"]),
        answer,
    ]
    return f"| {' | '.join(cells)} |"


def main():
    jobs = load_jobs()
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=f"of {', '.join(jobs)}; default all")
    parser.add_argument("--scale", type=float, default=1, help="multiply each job's size")
    parser.add_argument("--alone", action="store_true", help="skip the peers")
    parser.add_argument("--peers", nargs="+", help="only these peers")
    parser.add_argument("--runs", type=int, default=3, help="fresh processes for each contender")
    parser.add_argument("--release", type=Path, help="a checkout of kdist to time beside this one")
    parser.add_argument("--json", type=Path, help="append the results to this JSONL file")
    options = parser.parse_args()
    if unknown_jobs := set(options.jobs) - set(jobs):
        parser.error(f"no such job: {', '.join(unknown_jobs)}")
    mismatches = []
    for name in options.jobs or jobs:
        job = jobs[name]
        print(f"\n### {name}: {job.title}\n")
        print(f"| | First, s | Steady, s | {job.unit}/s | Peak MiB | Lead | At first | Answer |")
        print("|---" * 8 + "|")
        for contender, result in compare(
            name,
            options.scale,
            [] if options.alone else options.peers,
            options.runs,
            options.release,
        ):
            print(format_row(job, contender, result), flush=True)
            if result["error"] is not None and not result["error"] <= job.tolerance:
                mismatches.append(f"{contender} on {name}")
            if options.json:
                with options.json.open("a") as file:
                    record = {"job": name, "contender": contender, "scale": options.scale}
                    print(json.dumps(record | result), file=file)
    if mismatches:
        sys.exit(f"Answers differ from kdist's: {', '.join(mismatches)}")


if __name__ == "__main__":
    main()
