"""What outlives a request, and is reached from any process: shelves of kept entries, and questions between peers."""
