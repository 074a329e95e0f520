"""The three jobs (execute, grade, aggregate) and the workers that run them.

To follow one trial, read trials/trial.py, bases.py, execute.py and grade.py.
"""
