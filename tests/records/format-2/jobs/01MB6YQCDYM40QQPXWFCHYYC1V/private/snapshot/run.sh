echo "x is $1"; echo $1 >model-$1
[ $1$DISPATCH_ATTEMPT != b1 ] || exit 3
echo "{\"loss\": $DISPATCH_SWEEP_INDEX.5}" >$DISPATCH_RESULT_FILE
