echo "deployed, the old way"
