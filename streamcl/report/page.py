"""Putting the page together, and writing the files beside it."""

import base64
import io
import re
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import quote

import jinja2
import matplotlib
from matplotlib.figure import Figure

import streamcl
from streamcl.core.files import replacing
from streamcl.recipes.catalog import pictured
from streamcl.report import figures, tables
from streamcl.report.latex import as_latex
from streamcl.report.results import (
    Group,
    Result,
    budget_of,
    by,
    choices_of,
    grouped,
    is_rival,
    read_results,
    unfairness,
    unfinished_runs,
)

#: Past these, the page has tables alone, so that it stays quick to write and to open.
MAX_DRAWN_GROUPS, MAX_DRAWN_STREAMS, MAX_INSIDES = 12, 8, 16
MAX_UNFINISHED = 20
_STYLE: Any = {
    "text.parse_math": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "streamcl",
    "pdf.fonttype": 42,
    "font.size": 9,
    **{"axes.grid": True, "grid.alpha": 0.25, "axes.axisbelow": True},
    **{"axes.spines.top": False, "axes.spines.right": False},
}
_OWN_PDF = re.compile(r"\d{3}-[a-z-]+\.pdf")


@dataclass
class _Gallery:
    """Keeps each figure as a PDF, and hands it back for the page."""

    pdfs: dict[str, bytes] = field(default_factory=dict)

    def add(self, kind: str, caption: str, figure: Figure) -> dict[str, Any]:
        name = f"{len(self.pdfs) + 1:03}-{kind}.pdf"
        figure.savefig(pdf := io.BytesIO(), format="pdf", metadata={"CreationDate": None})
        figure.set_layout_engine("none")  # The layout holds, and working it out is half the time.
        figure.savefig(svg := io.BytesIO(), format="svg", metadata={"Date": None})
        self.pdfs[name] = pdf.getvalue()
        image = base64.b64encode(svg.getvalue()).decode()
        narrow = figure.get_figwidth() <= figures.NARROW
        return {"caption": caption, "image": image, "file": name, "narrow": narrow}


def files_folder(page: Path) -> Path:
    return page.with_name(f"{page.stem}-files")


def write_report(folder: Path, page: Path) -> list[str]:
    """Returns the warnings."""
    unfinished = unfinished_runs(folder)
    problems = list(map(str, unfinished[:MAX_UNFINISHED]))
    if more := unfinished[MAX_UNFINISHED:]:
        problems.append(
            f"{len(more):,} more runs did not finish; the leaderboard's files name them."
        )
    results = read_results(folder, problems)
    split = by(lambda result: bool(result["settings"].get("validation")), results)
    reported = split.get(False) or split[True]
    groups = grouped(reported, problems)
    tuned = grouped(split.get(True, []), problems) if False in split else []
    problems = [*unfairness(groups), *problems, *_unreadable(reported)]
    gallery = _Gallery()
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # A browser has fonts of its own.
        streams = list(_streams(groups, gallery))
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("streamcl.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    html = templates.get_template("page.html").render(
        title=folder.resolve().name,
        runs=len(reported),
        protocols={bool(run["settings"].get("horizon")) for run in reported},
        warnings=problems,
        streams=streams,
        tuning=[(group.title, [row[:4] for row in tables.leaderboard(group)]) for group in tuned],
        files=quote(files_folder(page).name),
        version=streamcl.__version__,
    )
    texts = {"csv": tables.as_csv, "md": tables.as_markdown, "tex": as_latex}
    files = {
        f"leaderboard.{kind}": write(groups, unfinished).encode() for kind, write in texts.items()
    }
    _write(page, html, files | gallery.pdfs)
    return problems


def _streams(groups: Sequence[Group], gallery: _Gallery) -> Iterator[dict[str, Any]]:
    styles, streams = figures.styles_for(groups), by(lambda group: group.stream, groups)
    shown = min(len(streams), MAX_DRAWN_STREAMS)
    for number, (stream, budgets) in enumerate(streams.items()):
        # Each stream has its share of the figures, and spends it on its largest budgets.
        drawn = budgets[-(MAX_DRAWN_GROUPS // shown) :] if number < shown else []
        yield {
            "title": stream,
            "figures": list(_of_stream(budgets, styles, gallery)) if drawn else [],
            "groups": [
                {
                    "budget": group.budget,
                    "table": tables.leaderboard(group),
                    "choices": _choices(group),
                    "figures": list(_of_group(group, styles, gallery))
                    if any(group is other for other in drawn)
                    else [],
                }
                for group in budgets
            ],
            "insides": list(_insides(budgets, MAX_INSIDES // shown, gallery)) if drawn else [],
        }


def _of_stream(groups: list[Group], styles: figures.Styles, gallery: _Gallery) -> Iterator[Any]:
    caption = "The score against FLOPs and against seconds, with a point for each budget."
    yield gallery.add("frontier", caption, figures.frontier(groups, styles))
    runs = (run for group in groups for run in group.runs)
    if run := next((run for run in runs if run.get("insights", {}).get("schedule")), None):
        found = run["insights"]["schedule"]
        some = f"{len(found['labels'])} of {found['classes']} classes"
        caption = f"The class schedule at seed {run['settings']['seed']}: {some}."
        yield gallery.add("schedule", caption, figures.schedule(run))


def _of_group(group: Group, styles: figures.Styles, gallery: _Gallery) -> Iterator[Any]:
    what = (
        "The score in each stretch"
        if group.runs[0]["settings"].get("horizon")
        else "Anytime accuracy"
    )
    caption = f"{what}: the mean over seeds, and one standard deviation."
    if len(group.rows) > figures.MAX_LINES:
        caption += f" These figures show the first {figures.MAX_LINES} methods."
    yield gallery.add("curves", caption, figures.curves(group, styles))
    if all(map(is_rival, group.runs)):
        return
    flops, nbytes = ("flops_by_item", "FLOPs"), ("nbytes_by_item", "B")
    yield gallery.add("flops", "Where the FLOPs went.", figures.spending(group, *flops))
    yield gallery.add("bytes", "Where the bytes were at the end.", figures.spending(group, *nbytes))
    if figure := figures.freezing(group, styles):
        yield gallery.add("freezing", "Freeze depth over time.", figure)


def _insides(groups: list[Group], maximum: int, gallery: _Gallery) -> Iterator[dict[str, Any]]:
    """Of each method's first seed, at its largest budget. A method's figures are never split."""
    runs = {name: next(iter(row.values())) for group in groups for name, row in group.rows.items()}
    limit = len(gallery.pdfs) + maximum
    for name, run in runs.items():
        found, drawn = run.get("insights", {}), []
        if len(gallery.pdfs) >= limit:
            return
        for key, title in (("fisher", "Fisher information"), ("sensitivity", "Sensitivity")):
            if found.get(key):
                drawn.append(
                    gallery.add(key, f"{title} by layer.", figures.by_layer(found[key], title))
                )
        if alike := found.get("similarity"):
            drawn.append(gallery.add("similarity", "Class similarity.", figures.similarity(alike)))
        for key, picture in pictured(run):
            drawn.append(gallery.add(key, picture.CAPTION, picture.figure(run[key])))
        examples = [list(row.values()) for row in run.get("examples", [])]
        if drawn or examples or found.get("tree"):
            title = f"{name}, seed {run['settings']['seed']}, {budget_of(run)}"
            yield {
                "title": title,
                "figures": drawn,
                "tree": found.get("tree"),
                "examples": examples,
            }


def _choices(group: Group) -> list[list[str]]:
    rows = [["Method", "Base", "Backbone", "Options given or tuned", "Settings that differ"]]
    firsts = {name: next(iter(row.values())) for name, row in group.rows.items()}
    settings = [run["learner"]["settings"] for run in firsts.values() if not is_rival(run)]
    for name, run in firsts.items():
        learner = run["learner"]
        given = (f"{key}={value}" for key, value in choices_of(run).items() if value is not None)
        own = (
            f"{key}={value}"
            for key, value in learner["settings"].items()
            if not is_rival(run) and any(other.get(key) != value for other in settings)
        )
        base = learner.get("base") or learner["recipe"]
        base += (
            f", with its own {' and '.join(parts)}" if (parts := learner.get("replaced")) else ""
        )
        rows.append([name, base, learner["backbone"] or "", ", ".join(given), ", ".join(own)])
    return rows


def _unreadable(results: list[Result]) -> Iterator[str]:
    if hit := [run["unreadable"] for run in results if run.get("unreadable", {}).get("causes")]:
        maximum = max(found["train"] + found["test"] for found in hit)
        yield f"{len(hit)} runs left out up to {maximum} unreadable images: {hit[0]['causes'][0]}"


def _write(page: Path, html: str, files: dict[str, bytes]) -> None:
    folder = files_folder(page)
    for path, content in {
        **{folder / n: c for n, c in files.items()},
        page: html.encode(errors="replace"),
    }.items():
        with replacing(path) as scratch:
            scratch.write_bytes(content)
    for path in folder.iterdir():
        if _OWN_PDF.fullmatch(path.name) and path.name not in files:
            path.unlink()
