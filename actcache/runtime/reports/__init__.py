"""What jobs write for people to read: metrics, tables, figures, histories and cards."""
