"""Do N ranks compute what one process would on the same samples?"""
