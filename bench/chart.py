"""Draw the last results of `python -m bench`, and of `python -m bench.peers` if any, as an SVG."""

import argparse
import json
from html import escape
from pathlib import Path

from bench._measure import ROOT
from bench._report import results_path
from bench._workloads import MAIN

_COLOURS = {"streamrec": "#0b6bcb", "tf.data": "#e8871e"}
_PEER_COLOUR = "#8a94a0"
_WIDTH, _BAR_START, _LONGEST_BAR, _LINE = 800, 190, 430, 17


def _text(x, y, content, extra=""):
    return f'<text x="{x:.0f}" y="{y}" {extra}>{escape(content)}</text>'


def draw(main, peers):
    """A group of bars a workload, each scaled to its quickest reader."""
    shapes = [
        _text(12, 24, "Records a second (longer is better)", 'font-size="15" font-weight="bold"'),
        _text(12, 42, main["hardware"], 'fill="#555"'),
    ]
    y = 58
    for name in (name for name in MAIN if name in main["results"]):
        result = main["results"][name]
        rates = {"streamrec": result["ordered"]["rate"], "tf.data": result["tf.data"]["rate"]}
        rates |= {peer: found["rate"] for peer, found in peers.get(name, {}).items() if peer not in rates}
        shapes.append(_text(12, y + 11, name, 'font-weight="bold"'))
        for reader, rate in rates.items():
            length = max(1, _LONGEST_BAR * rate / max(rates.values()))
            colour = _COLOURS.get(reader, _PEER_COLOUR)
            ratio = f" ({rate / rates['tf.data']:.1f}x tf.data)" if reader == "streamrec" else ""
            shapes += [
                _text(_BAR_START - 8, y + 11, reader, 'text-anchor="end"'),
                f'<rect x="{_BAR_START}" y="{y}" width="{length:.1f}" height="{_LINE - 3}" fill="{colour}"/>',
                _text(_BAR_START + length + 6, y + 11, f"{rate:,.0f}{ratio}"),
            ]
            y += _LINE
        y += _LINE // 2
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{y}"'
            f' viewBox="0 0 {_WIDTH} {y}" font-family="sans-serif" font-size="12" role="img">',
            "<title>Records a second, by workload and reader</title>",
            f'<rect width="{_WIDTH}" height="{y}" fill="white"/>',
            *shapes,
            "</svg>\n",
        ]
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", nargs="?", type=Path, default=ROOT / "docs" / "benchmarks.svg")
    parser.add_argument("--scale", type=float, default=1.0, help="which run to draw")
    arguments = parser.parse_args()
    results, peers = (results_path(suite, arguments.scale) for suite in ("main", "peers"))
    if not results.exists():
        parser.error("there are no results yet: run `python -m bench` first")
    peer_results = json.loads(peers.read_text())["results"] if peers.exists() else {}
    arguments.output.write_text(draw(json.loads(results.read_text()), peer_results))
    print(f"Wrote {arguments.output}")


if __name__ == "__main__":
    main()
