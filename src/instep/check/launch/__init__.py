"""Starting the script's processes, and what is set up in each before the script runs."""
