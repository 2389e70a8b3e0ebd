"""The page of `report --html`, which needs no other file and runs no script.

- `layout` writes the page, with what needs a person first. `style.css` goes into it.
- `timeline` draws one job's attempts, and its steps against time.
- `plot` draws a sweep's results against its axes.
"""
