"""`cubinery trace`: a manifest from the calls that a script makes."""
