"""One self-contained page with the node's own charts."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

from ..profiling.report import Report, to_json

WEB = Path(__file__).parent.parent / "web"

_PAGE = """<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width"><title>Dyno report</title>
<style>:root{{color-scheme:light dark}} body{{max-width:900px;margin:2em auto;padding:0 1em}}</style>
<body><script type="application/json" id="report">{report}</script>
<script type="module">{code}
const report = JSON.parse(document.getElementById("report").textContent);
{start}
</script></body></html>
"""


def _modules(name: str, found: dict[str, str]) -> dict[str, str]:
    """Each after those that it imports. They become one script, since a page opened from disk cannot import."""
    if name not in found:
        source = (WEB / "charts" / name).read_text(encoding="utf-8")
        for imported in re.findall(r'^import .* from "\./(.+)";$', source, flags=re.MULTILINE):
            _modules(imported, found)
        found[name] = source
    return found


def _page(module: str, start: str, report: dict[str, Any]) -> str:
    sources = _modules(module, {}).values()
    code = re.sub(r"^import .*;\n|^export ", "", "\n".join(sources), flags=re.MULTILINE)
    return _PAGE.format(report=to_json(report).replace("<", "\\u003c"), code=code, start=start)


def page(report: Report) -> str:
    start = 'const view = new ProfileView({}); document.body.append(view.root); view.show([{ key: "report", report }]);'
    return _page("profile_view.js", start, report)


def tuning_page(outcome: dict[str, Any]) -> str:
    return _page("tuning_view.js", "document.body.append(tuningPage(report));", outcome)
