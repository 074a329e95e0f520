<?xml version="1.0" encoding="UTF-8"?>
<testsuites name="inputs" tests="2" failures="1" errors="0" time="0.032">
<testsuite name="inputs.cmd" tests="2" failures="1" errors="0" time="0.032" timestamp="2027-01-02T15:37:35">
<testcase classname="inputs.cmd" name="a" time="0.025"/>
<testcase classname="inputs.cmd" name="b" time="0.007"><failure type="exact" message="expected &quot;z&quot;, got &quot;y&quot;">evalfleet show 20270102-153735-4d18 b.1</failure></testcase>
</testsuite>
</testsuites>
