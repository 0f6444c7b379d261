"""What the operator wrote, validated once into frozen types."""
