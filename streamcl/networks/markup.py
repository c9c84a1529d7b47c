"""Leaving out a text's HTML. It is built into the tokenizer, so that an export does the same."""

from html.entities import name2codepoint
from typing import Any

_ELEMENTS = (
    "a|abbr|article|aside|b|big|blockquote|body|br|button|caption|center|cite|code|col|colgroup|dd"
    "|del|div|dl|dt|em|figcaption|figure|font|footer|form|h[1-6]|head|header|hr|html|i|img|input"
    "|ins|label|li|link|main|meta|nav|o:p|ol|option|p|pre|script|section|select|small|span|strike"
    "|strong|style|sub|sup|table|tbody|td|tfoot|th|thead|title|tr|u|ul"
)
#: No part reads past the next <, so the time stays linear.
_FORMS = (
    r"<(?:style|script)\b[^<>]*>[^<]*(?=</(?:style|script)>)",
    r"<!--[^<]*?-->|<!(?:--|\[|doctype)[^<>]*>",
    rf"</(?:{_ELEMENTS})>|<[bh]r ?/?>",
    rf"<(?:{_ELEMENTS})\s[^<>=]*=[^<>]*>",
    # A lone tag in a sentence, as in "centre a <div>", is the text's subject.
    rf"<(?:{_ELEMENTS})>(?=\s*<|\S|[ \t]*[\r\n])(?![.,;:?!)])",
)
_ENTITIES = ("nbsp", "quot", "lt", "gt", "lsquo", "rsquo", "ldquo", "rdquo", "ndash", "mdash")


def skip_markup(tokenizer: Any) -> None:
    from tokenizers import Regex, normalizers

    signs = {f"&{name};": chr(name2codepoint[name]) for name in _ENTITIES}
    steps: list[Any] = [normalizers.Replace(Regex(rf"(?i:(?:{'|'.join(_FORMS)})\s*)+"), " ")]
    steps += [normalizers.Replace(*pair) for pair in (signs | {"&#39;": "'", "&amp;": "&"}).items()]
    tokenizer.normalizer = normalizers.Sequence([*steps, *filter(None, [tokenizer.normalizer])])
