"""`instep.compare`: are two modules or callables identical, apart by rounding only, or different?"""
