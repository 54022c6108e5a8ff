"""A sheet that lives elsewhere: on a laptop, or in Google Sheets.

The user's copy is the original. Its mirror is a file beside the state, which the rest of `sweep`
takes for the sheet. A sync brings edits into the mirror, and takes results out.
"""
