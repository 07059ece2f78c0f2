"""Tool calls that a model wrote as text, in the markup that it was trained on, because its server did not parse them.

`markup.py` reads each model family's markup. `scanner.py` decides, as text streams by, whether markup is a call or
only a quotation. `decoders.py` puts the calls into the answer.

Nothing here runs unless the model has the trait `text_tool_calls` and the request offers tools.
"""
