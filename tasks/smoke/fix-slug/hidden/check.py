from slug import slugify

assert slugify("Hello,  World!") == "hello-world"
assert slugify("  Top 10 tips ") == "top-10-tips"
assert slugify("a_b") == "a-b"
assert slugify("!!!") == ""
print("4 checks passed")
