"""`cubinery report`: artifacts and benchmark results as one HTML page."""
