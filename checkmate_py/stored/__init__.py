"""What users keep on disk: plan files, cache folders and pickles. Only this knows old formats."""
