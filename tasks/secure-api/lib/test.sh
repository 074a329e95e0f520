# Runs the tests in a directory. Graders read report.xml.
node --test --test-reporter=spec --test-reporter-destination=stdout \
  --test-reporter=junit --test-reporter-destination=report.xml "$1/**/*.test.ts"
