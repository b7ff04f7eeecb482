"""The `resume` question: does a job that is interrupted and started again go on as it would have?"""
