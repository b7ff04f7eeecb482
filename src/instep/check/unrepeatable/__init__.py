"""Do two runs of the script give the same bits?"""
