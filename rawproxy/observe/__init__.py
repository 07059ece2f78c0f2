"""What an operator can see: the logs, the metrics, the traces and the recent history."""
