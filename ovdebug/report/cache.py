"""What the cache folder holds."""

from datetime import datetime
from typing import Any

from ovdebug import kept
from ovdebug.files import cache_root
from ovdebug.report.tables import table
from ovdebug.text import byte_size

# The folders of exports, of releases, and of the versions of transformers that export.
_DOWNLOADED = ("openvino-20[0-9][0-9].*", "releases/*python-3*", "transformers/[0-9].[0-9]*")


def cache_document(removed: int | None) -> dict[str, Any]:
    """A reference and what was measured against it count as one."""
    references: dict[tuple[str, str], dict[str, Any]] = {}
    for one in kept.list_kept():
        used = datetime.fromtimestamp(one.used).isoformat(" ", "minutes")
        first = {"reference": one.label.reference, "asked": one.label.asked, "used": used, "bytes": 0}
        references.setdefault((one.label.reference, one.label.asked), first)["bytes"] += one.size
    others = [path for pattern in _DOWNLOADED for path in sorted(cache_root().glob(pattern)) if path.is_dir()]
    return {
        "folder": str(kept.kept_folder()),
        "limit": int(kept.size_limit()),
        "removed": removed,
        "references": list(references.values()),
        "unknown": [str(path) for path in kept.list_unknown()],
        "others": {str(path): kept.folder_size(path) for path in others},
    }


def cache_text(document: dict[str, Any]) -> str:
    references = document["references"]
    lines = [] if document["removed"] is None else [f"Removed {byte_size(document['removed'])}."]
    size, limit = byte_size(sum(one["bytes"] for one in references)), byte_size(document["limit"])
    lines.append(f"Kept references: {size} of at most {limit} (OVDEBUG_KEEP), in {document['folder']}")
    if references:
        rows = [[one["used"], byte_size(one["bytes"]), one["reference"], one["asked"]] for one in references]
        lines += ["", table([["last used", "size", "reference", "kept for"], *rows], "<>")]
    if document["unknown"]:
        lines += ["", "These are damaged or not from ovdebug, so it never removes them:"]
        lines += [f"  {path}" for path in document["unknown"]]
    if document["others"]:
        lines += ["", "Exports and releases, which come back when they are needed if you delete them:"]
        lines += [f"  {byte_size(size):>9}  {path}" for path, size in document["others"].items()]
    return "\n".join(lines)
