"""`instep check -- COMMAND`: runs the command once in a sandbox, and checks each training job that it would start."""
