<?xml version="1.0" encoding="UTF-8"?>
<testsuites name="suite" tests="2" failures="1" errors="0" time="0.071">
<testsuite name="suite.reference" tests="1" failures="0" errors="0" time="0.030" timestamp="2027-01-08T10:54:34">
<testcase classname="suite.reference" name="greet" time="0.030"/>
</testsuite>
<testsuite name="suite.reference no-agents-md" tests="1" failures="1" errors="0" time="0.041" timestamp="2027-01-08T10:54:34">
<testcase classname="suite.reference no-agents-md" name="greet" time="0.041"><failure type="verify" message="exited with 2: cmp: greeting.txt: No such file or directory">evalfleet show 20270108-105434-9bf3 greet.reference-no-agents-md.1</failure></testcase>
</testsuite>
</testsuites>
