"""The endpoints that rawproxy answers itself, such as tickets, model lists and token counts."""
