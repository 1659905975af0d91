"""Every patch of torch and every private name that the recorder uses, behind the events of events.py."""
