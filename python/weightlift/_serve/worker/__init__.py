"""What the servers share that weightlift runs around libraries which have none of their own."""
