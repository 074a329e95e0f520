"""Files copied into the sandbox. They run on the task's interpreters: Python 3.9 syntax, standard library only."""
