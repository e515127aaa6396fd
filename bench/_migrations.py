"""Converting runs that earlier releases saved."""

from typing import Any


def migrate_run(saved: dict[str, Any], version: int) -> None:
    """Convert a parsed run of format `version` to the present format, in place.

    Fields that were added later have defaults, so only renamed ones need converting.
    """
    if version <= 2:
        for result in (*saved.get("results", ()), *saved.get("ladder", ())):
            result["case"]["variant"] = result["case"].pop("twist")
