"""The credentials that identify us to vendors, and the redactor that keeps them out of logs and answers."""
