"""`cubinery tune`: measures the tilings that fit each shape, for selection to go by."""
