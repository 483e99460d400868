"""The run store: what a run's folder holds, and how it is read and written."""
