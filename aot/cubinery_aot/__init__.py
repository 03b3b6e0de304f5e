"""The build side of cubinery. It is used through the `cubinery` command; none of its Python names is public."""
