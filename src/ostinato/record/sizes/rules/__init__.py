"""The project's own rules for the sizes of operators' results, and for the layouts of views."""

from ostinato.record.sizes.rules import general, layers, linalg  # noqa: F401
from ostinato.record.sizes.rules.general import may_select, result_sizes
from ostinato.record.sizes.rules.table import Misfit, NoRule, require, same
from ostinato.record.sizes.rules.views import IN_PLACE, VIEWS, View

__all__ = [
    "IN_PLACE",
    "VIEWS",
    "Misfit",
    "NoRule",
    "View",
    "may_select",
    "require",
    "result_sizes",
    "same",
]
