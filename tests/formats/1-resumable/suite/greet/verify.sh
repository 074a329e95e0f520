cmp expected.txt greeting.txt
