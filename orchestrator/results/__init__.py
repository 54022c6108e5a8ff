"""What the runs came to: as rows to report, as columns of the sheet, and as DataFrames."""
