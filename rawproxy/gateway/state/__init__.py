"""What outlives a request, and can be reached from any process.

Two features live here: answers that are kept for browsers (`kept_answers.py`), and stored responses (`responses.py`,
`running_responses.py` and `origins.py`). Both rest on `shared.py`, which has bounded tables of expiring entries, called
shelves, and a way to ask another process a question.
"""
