"""Would the job hang in the iterations that a shortened run leaves out?"""
