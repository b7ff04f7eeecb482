"""`instep.compare`: are two modules or callables identical, apart by rounding only, or different?"""

from instep.checker.compare.verdicts import CannotCompare, Comparison, compare

__all__ = ["CannotCompare", "Comparison", "compare"]
