"""All the recorder's patches of torch and uses of its private names. They report through events.py."""
