"""The leaderboard for pdfLaTeX, with no package but booktabs."""

import re
import unicodedata
from collections.abc import Sequence

from streamcl.report.results import Group, Unfinished
from streamcl.report.tables import leaderboard, printable

_MARKS = {
    **{mark: f"\\{mark}" for mark in "&%$#_{}"},
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "*": "{*}"},
    **{"±": r"$\pm$", "−": "$-$", "×": r"$\times$", "\u2013": "--", "\u2014": "---"},
    **{letter: letter for letter in "ßæÆøØœŒłŁ"},
}
_GREEK = (
    "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi pi rho sigma tau "
    "upsilon phi chi psi omega Gamma Delta Theta Lambda Xi Pi Sigma Upsilon Phi Psi Omega"
)
for _name in _GREEK.split():
    _case, _letter = "CAPITAL" if _name.istitle() else "SMALL", _name.upper().replace("MBD", "MD")
    _MARKS[unicodedata.lookup(f"GREEK {_case} LETTER {_letter}")] = f"$\\{_name}$"
_ACCENTS = dict(zip("\u0300\u0301\u0302\u0303\u0308\u030a\u030c\u0327", "`'^~\"rvc", strict=True))
#: A name longer than this wraps, in a column of a fixed width.
LONG_NAME = 20


def as_latex(groups: Sequence[Group], unfinished: Sequence[Unfinished]) -> str:
    parts = ["% Needs \\usepackage{booktabs}.\n"]
    for group in groups:
        titles, *cells = leaderboard(group, "diff. {}")
        is_long = any(len(row[0]) > LONG_NAME for row in cells)
        columns = (r"p{0.2\linewidth}" if is_long else "l") + "r" * (len(titles) - 1)
        header = " & ".join(map(_stacked, titles)) + r" \\"
        rows = (
            " & ".join([_wrapped(name) if is_long else _plain(name), *map(_plain, rest)]) + r" \\"
            for name, *rest in cells
        )
        lines = [
            *(r"\begin{table*}", r"\centering\footnotesize\setlength{\tabcolsep}{3pt}"),
            rf"\caption{{{_plain(group.title)}}}",
            *(rf"\begin{{tabular}}{{{columns}}}", r"\toprule", header, r"\midrule", *rows),
            *(r"\bottomrule", r"\end{tabular}", r"\end{table*}", ""),
        ]
        parts.append("\n".join(lines))
    parts += (rf"\noindent{{\footnotesize{_wrapped(str(run))}\par}}" + "\n" for run in unfinished)
    return "\n".join(parts)


def _plain(text: str) -> str:
    return "".join(map(_character, unicodedata.normalize("NFKC", printable(text))))


def _character(mark: str) -> str:
    """One that pdfLaTeX has no glyph for is given by its number."""
    if mark in _MARKS or mark.isascii():
        return _MARKS.get(mark, mark)
    letter, *accents = list(unicodedata.normalize("NFD", mark))
    if letter.isascii() and len(accents) == 1 and accents[0] in _ACCENTS:
        return f"\\{_ACCENTS[accents[0]]}{{{letter}}}"
    return f"{{[}}U+{ord(mark):04X}]"


def _stacked(title: str) -> str:
    words = re.findall(r"[^ -]+-?", title)
    return r"\shortstack{" + r"\\".join(map(_plain, words)) + "}" if words[1:] else _plain(title)


def _wrapped(text: str) -> str:
    """It may break after a sign, and within a very long word."""
    pieces = re.findall(r"[^\W_]{0,14}[\W_]?", text)
    return r"\rightskip=0pt plus 1fil " + r"\allowbreak{}".join(map(_plain, filter(None, pieces)))
