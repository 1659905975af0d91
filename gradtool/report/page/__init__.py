"""The pages that `--html` writes: each one offline file, from the Jinja templates in `templates`."""
