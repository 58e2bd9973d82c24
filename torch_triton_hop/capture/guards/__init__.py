"""What a captured graph has assumed, as Dynamo guards or as checks in an exported graph."""
