# Uses the template's compiler options, so that loosening tsconfig.json has no effect.
cp "$SUITE/template/tsconfig.json" tsconfig.json && node_modules/.bin/tsc --noEmit
