"""What every long job needs: errors, progress, devices, folders, hashes and splits."""
