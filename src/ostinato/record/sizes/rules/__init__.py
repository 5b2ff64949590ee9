"""The project's own rules for the sizes of operators' results, and for the layouts of views."""

from ostinato.record.sizes.rules import general, layers  # noqa: F401
from ostinato.record.sizes.rules.general import may_select, result_sizes
from ostinato.record.sizes.rules.table import NoRule, require, same
from ostinato.record.sizes.rules.views import VIEWS, View

__all__ = ["VIEWS", "NoRule", "View", "may_select", "require", "result_sizes", "same"]
