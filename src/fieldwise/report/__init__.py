"""One self-contained HTML page on a model's performance and on what it has learned.

May import `progress`, the adapters (`torch`, `distributed`, `interop`, `datasets`), `training` and
what that may import.
"""

from fieldwise.errors import require_extra

with require_extra("report", "The report"):
    from fieldwise.report.page import write_report

__all__ = ["write_report"]
