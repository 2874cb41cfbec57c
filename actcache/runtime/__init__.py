"""What every long job needs: errors, progress, devices, ranks, folders and checksummed records."""
